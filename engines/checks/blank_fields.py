"""The check of variable fields whose cell in the data file is empty: nothing may be printed there."""

import numpy as np

from engines.checks.base import CheckInput, CheckResult, Violation
from engines.checks.text_fields import normalise_field
from engines.checks.variable_fields import get_page_box, get_working_box, sample_box
from engines.results import FieldResult


def check_blank_fields(pair: CheckInput) -> CheckResult:
    violations = []
    results = []
    for placed in pair.blank_fields:
        name, box = placed.field.name, get_page_box(pair, placed)
        is_blank = normalise_field(sample_box(pair, np.array(box, float), 1 / pair.scan_scale)) is None
        results.append(FieldResult(box, name, "" if is_blank else None))
        if not is_blank:
            detail = f"field {name} has print, but its cell in the data file is empty"
            violations.append(Violation("stray_ink", get_working_box(pair, placed), 1, 0, detail))
    return CheckResult(violations, fields=tuple(results))
