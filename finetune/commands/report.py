"""`finetune report`"""

from argparse import Namespace
from pathlib import Path

from finetune.errors import UserError
from finetune.report.page import PAGE, write_page


def run(args: Namespace) -> None:
    folders = [Path(run).expanduser() for run in args.runs]
    path = Path(args.output).expanduser() if args.output else folders[0] / PAGE if len(folders) == 1 else Path(PAGE)
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output is {path}: name a file that ends in .html")
    write_page(folders, path)
    print(path)
