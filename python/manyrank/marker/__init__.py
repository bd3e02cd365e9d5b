"""Makes the body of a marked test behave in the ranks as it would in pytest's own process."""

# The hidden fixture through which a marker's sizes become parameters.
LAYOUT = "_manyrank_layout"
# The name of the pytest plugin that watches what fixtures do.
WATCHER = "manyrank-setup-watcher"
