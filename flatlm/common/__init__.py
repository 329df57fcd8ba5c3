"""What every part needs: messages, the machine, the hub, text files, and code that a config names."""
