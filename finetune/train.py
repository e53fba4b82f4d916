import sys

from finetune.commands import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
