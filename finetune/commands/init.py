"""`finetune init`"""

import json
import shlex
from argparse import Namespace

from finetune.errors import UserError

STARTER = """\
model: {model}  # a Hub id or a folder
data:
  train: {data}  # a file, folder, glob or Hub id
  max_length: 2048
lora:
  rank: 16
  alpha: 32
  layers: all  # or a number of top blocks, which is much faster over several epochs
batch:
  size: 16  # over the whole cluster
optimizer:
  lr: 2e-4
train:
  epochs: 1
"""


def run(args: Namespace) -> None:
    model, data = (json.dumps(text, ensure_ascii=False) for text in (args.model, args.data))
    try:
        with open(args.file, "x", encoding="utf-8") as file:
            file.write(STARTER.format(model=model, data=data))
    except OSError as error:
        raise UserError(f"can't create {args.file}: {error.strerror}") from error
    name = shlex.quote(args.file)
    print(f"Wrote {args.file}. Check it with `finetune data {name}`, then run `finetune train {name}`.")
