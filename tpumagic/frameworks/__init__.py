"""One subpackage per framework: the only code that imports it."""
