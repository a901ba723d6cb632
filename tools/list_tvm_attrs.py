"""Write reprokit/formats/tvm_attrs.json from the installed apache-tvm.

TVM's JSON holds a number either for an inline field or for the index of a node, depending on the field's declared
type. The file lists, for each attrs class, the fields whose numbers are inline.
"""

import json
from pathlib import Path

import tvm.relax  # noqa: F401 (registers the attrs classes)
from tvm_ffi import core
from tvm_ffi.registry import get_registered_type_keys

lines = []
for key in sorted(str(key) for key in get_registered_type_keys() if str(key).endswith("Attrs")):
    fields = core._lookup_or_register_type_info_from_type_key(key).fields
    kinds = {field.name: json.loads(field.metadata["type_schema"])["type"] for field in fields}
    lines.append(f' "{key}": ' + json.dumps({name: kind for name, kind in kinds.items() if kind in ("int", "float")}))
target = Path(__file__).parent.parent / "reprokit" / "formats" / "tvm_attrs.json"
target.write_text("{\n" + ",\n".join(lines) + "\n}\n")
