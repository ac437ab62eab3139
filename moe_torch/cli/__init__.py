"""The ``moe-torch`` command. Its flags are public; the modules behind them are not."""

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. An error gets one line, and bad input status 2."""
    from moe_torch.cli import bench, check, inspect, merge, prune, train
    from moe_torch.cli.limits import is_out_of_memory

    parser = argparse.ArgumentParser("moe-torch", description="Mixture-of-Experts for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"train": train, "bench": bench, "check": check, "inspect": inspect}
    modules |= {"merge": merge, "prune": prune}
    for name, module in modules.items():
        about = module.__doc__
        # Exact flags only, so that a new flag never makes a script's abbreviation ambiguous.
        module.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    args = parser.parse_args(argv)
    try:
        status: int = modules[args.command].run(args)
        return status
    except KeyboardInterrupt:
        return 130
    except FloatingPointError as error:
        status, message = 1, str(error)
    except (ValueError, OSError, ImportError) as error:
        status, message = 2, str(error)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        status, message = 2, f"out of memory; {modules[args.command].TO_SAVE_MEMORY}"
    sys.stderr.write(f"moe-torch {args.command}: {' '.join(message.split())}\n")
    return status
