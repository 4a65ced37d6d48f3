"""From a graph of terms to source: `calls` finds the modules, `functions` makes a function for
each kind, and `printer` names the values."""
