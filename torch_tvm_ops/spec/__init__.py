"""Plain data that describes an op and a call. Nothing here compiles or launches."""
