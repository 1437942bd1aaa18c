"""Speed targets, as ratios within one run. Each module is a command: python -m benchmarks.<name>"""
