"""The Arrow types and field metadata that the connectors and the pipeline agree on."""

import pyarrow as pa

#: Field metadata of a string column whose integer values are written to JSON without quotes.
UNQUOTED_INTEGER_METADATA = {b"bare": b"integers"}
#: Field metadata of a string column that contains JSON, which is embedded in JSON output verbatim.
JSON_TEXT_METADATA = {b"nested": b"json"}
INTEGER_PATTERN = r"^(0|-?[1-9][0-9]*)$"


def is_numeric_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an Arrow list of numbers."""
    list_checks = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(check(data_type) for check in list_checks) and (
        pa.types.is_floating(data_type.value_type) or pa.types.is_integer(data_type.value_type)
    )
