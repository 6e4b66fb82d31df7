"""The commands of `cba`, which `loader` lists."""
