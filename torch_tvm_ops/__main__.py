"""python -m torch_tvm_ops"""

import argparse
import sys
from collections.abc import Sequence

from .builder import cache, runtime, standalone
from .deploy import doctor
from .errors import CompileError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_tvm_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check versions, compilers, driver and GPU, and run one op")
    commands.add_parser("prebuild", help="build the C++ runtime into the cache, as for an image")
    commands.add_parser("include-dir", help="print the folder of torch_tvm_ops.h, for a C++ program")
    caching = commands.add_parser("cache", help="show, prune or clear the cache of builds")
    caching.add_argument("action", nargs="?", default="show", choices=("show", "prune", "clear"))
    caching.add_argument(
        "--max-size", type=cache.parse_size, help="what to prune to, such as 500M (default: the limit)"
    )
    return parser


def _cache(action: str, max_size: int | None) -> None:
    if action != "show":
        limit = 0 if action == "clear" else cache.limit() if max_size is None else max_size
        print(f"freed {cache.prune(limit) / 2**20:.1f} MiB")
    sizes = [size for _, size, _ in cache.usage()]
    print(
        f"{cache.root()}: {len(sizes)} entries, "
        f"{sum(sizes) / 2**20:.1f} MiB of {cache.limit() / 2**20:.0f} MiB"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            return 0 if doctor.run() else 1
        if options.command == "include-dir":
            print(standalone.INCLUDE)
        elif options.command == "cache":
            _cache(options.action, options.max_size)
        elif problem := cache.problem():
            raise CompileError(f"{problem}; set TORCH_TVM_OPS_CACHE_DIR to a folder of your own")
        else:
            print(runtime.path())
    except (CompileError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
