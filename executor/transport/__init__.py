"""How bytes leave the daemon: rings to its workers, and links to other daemons."""
