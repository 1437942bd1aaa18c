"""Getting ops to other machines: bundles, and the command line."""
