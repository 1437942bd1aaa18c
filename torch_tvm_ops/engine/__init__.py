"""From a recipe to code that the C++ runtime can call: the cache, variants and loading."""
