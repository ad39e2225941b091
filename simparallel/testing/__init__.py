"""For test suites: the pytest plugin, and what it is built on."""
