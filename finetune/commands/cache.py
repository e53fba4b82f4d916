"""`finetune cache`"""

import shutil
from argparse import Namespace

from finetune.planning.hosts import size_text
from finetune.storage import cache_folder

# Only these are touched: FINETUNE_CACHE may name a folder that holds other things too.
KINDS = ("frozen", "data")


def run(args: Namespace) -> None:
    for folder in map(cache_folder, KINDS):
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
        print(f"{folder}{'' if entries else ': empty'}")
        for entry in entries:
            size = sum(file.stat().st_size for file in (entry, *entry.rglob("*")) if file.is_file())
            if args.clear:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            print(f"  {size_text(size):>9}  {entry.name}{' deleted' if args.clear else ''}")
