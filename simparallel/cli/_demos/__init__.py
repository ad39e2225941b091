"""One module per demo, named as on the command line. Each has `build() -> Demo`."""
