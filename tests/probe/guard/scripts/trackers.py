"""Uses the tracker that the first argument names as a training script would."""

import argparse
import os
import sys

settings = {"lr": 0.1}


def use_wandb():
    os.environ["WANDB_MODE"] = "online"
    import wandb

    wandb.login(key="0" * 40)
    with wandb.init(project="p", config=settings, mode="online", settings=wandb.Settings(mode="online")) as run:
        wandb.log({"loss": 1.0, "table": wandb.Table(columns=["a"])})
        os.makedirs(f"out/{run.name}")
        run.log_artifact(wandb.Artifact("model", type="model"))
        return wandb.config.lr


def use_mlflow():
    import mlflow

    mlflow.set_experiment("p")
    mlflow.autolog()
    assert mlflow.search_experiments() == []
    with mlflow.start_run(run_name="r") as run:
        mlflow.log_params(settings)
        mlflow.log_artifact("log.txt")
        mlflow.tracking.MlflowClient().log_metric(run.info.run_id, "loss", 1.0)
        os.makedirs(f"out/{mlflow.active_run().info.run_id}")
    assert mlflow.active_run() is None
    return settings["lr"]


def use_comet_ml():
    import comet_ml

    experiment = comet_ml.Experiment(api_key="0", project_name="p")
    with experiment.train():
        experiment.log_metric("loss", 1.0)
    comet_ml.start(api_key="0").log_parameters(settings)
    experiment.end()
    return settings["lr"]


def use_neptune():
    import neptune

    run = neptune.init_run(project="a/p", api_token="0")
    run["settings"] = settings
    run["train/loss"].append(1.0)
    run.stop()
    return settings["lr"]


def use_clearml():
    from clearml import Logger, Task

    task = Task.init(project_name="p", task_name="t")
    Logger.current_logger().report_scalar("loss", "train", 1.0, 0)
    return task.connect(settings)["lr"]


def use_trackio():
    import trackio

    trackio.init(project="p", config=argparse.Namespace(**settings), space_id="me/space")
    trackio.log({"loss": 1.0})
    trackio.finish()
    return trackio.config.lr


print(globals()[f"use_{sys.argv[1]}"]())
