"""The daemon and the command line. Private: it may change in any release."""
