"""Private helpers for the daemon, the workers and the plug-ins. They import no library."""
