"""Whether a build of a library works on this machine, found out in a child process and remembered."""
