"""From tokens to a ``Routing``: the projection, the rules of the choice, and its losses."""
