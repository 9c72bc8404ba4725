from triptych.experiment.config import parse_config
from triptych.experiment.config_files import read_config


def task_from(config, *flags):
    task = parse_config([read_config(config)], list(map(str, flags))).build_task()
    task.configure_model()
    return task.eval()
