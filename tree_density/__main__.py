from .cli import main

main(prog_name="tree-density")
