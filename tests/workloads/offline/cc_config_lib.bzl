"""Stands in, for Bazel 8, for the helpers of rules_cc that `headroom init`'s toolchain calls."""

def _maker(type_name, lists, **defaults):
    empty = {name: [] for name in lists}
    return lambda **fields: struct(type_name = type_name, **(empty | defaults | fields))

feature = _maker("feature", ["flag_sets", "env_sets", "requires", "implies", "provides"], enabled = False)
flag_set = _maker("flag_set", ["with_features"])
flag_group = _maker(
    "flag_group",
    ["flag_groups"],
    iterate_over = None,
    **{"expand_if_" + test: None for test in ["available", "not_available", "true", "false", "equal"]}
)
tool_path = _maker("tool_path", [])

# Bazel loads these too, but nothing here calls them.
action_config, artifact_name_pattern, env_entry, env_set, feature_set = [None] * 5
make_variable, tool, variable_with_value, with_feature_set = [None] * 4
