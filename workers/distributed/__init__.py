"""The process groups of a mesh, and the rendezvous at which its ranks meet."""
