"""The `flatlm` command. The sources keep their bare imports, and lie in template/ beside this file."""
