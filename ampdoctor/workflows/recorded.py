"""Judges a run that cannot be repeated from here, so that its fixes stay untried."""

import os
from pathlib import Path

from ampdoctor.model.job import Job, Run
from ampdoctor.model.options import Options
from ampdoctor.model.recipe import FLAGS_PATH
from ampdoctor.model.report import Report
from ampdoctor.workflows.fixing import Fixer
from ampdoctor.workflows.judging import judge

_UNTRIED = "only `ampdoctor check` runs a script again"


def judge_recorded(job: Job, run: Run, options: Options) -> Report:
    """Fixes get their diffs only while the files are as the run saw them."""
    files = {path: text for path, text in run.trace.sources.items() if path != FLAGS_PATH}
    has_target = not job.recipe.has_file or os.path.abspath(job.target) in files
    if has_target and all(_holds(path, text) for path, text in files.items()):
        return Fixer(job, options).with_untried_fixes(judge(job, run, options), _UNTRIED)
    return judge(job, run, options, files_at_hand=False)


def _holds(path: str, text: str) -> bool:
    try:
        return Path(path).read_text(encoding="utf-8-sig").rstrip() == text.rstrip()
    except (OSError, ValueError):
        return False
