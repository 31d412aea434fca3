"""Run `ds-train` commands in the test's own process."""

from ds_train.cli import main


def command(*arguments):
    return main(list(map(str, arguments)))


def predict(model, source, output, *options):
    return command("predict", model, source, "-o", output, *(["--options", *options] if options else []))
