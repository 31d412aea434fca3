"""Low-level file handling: tensor files, atomic writes, locks, content hashes and the model hub."""
