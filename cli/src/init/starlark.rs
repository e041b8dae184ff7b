//! Writes the calls of a BUILD file.

use serde_json::Value;

/// Formats a call with keyword arguments, and leaves out those that are null. Starlark reads JSON's strings,
/// lists and objects.
pub fn call(function: &str, arguments: &Value) -> String {
    let argument = |(name, value): (&String, &Value)| {
        let text = match value {
            Value::Null => return None,
            Value::Bool(true) => "True".into(),
            Value::Bool(false) => "False".into(),
            _ => format!("{value:#}").replace("\n  ", "\n    ").replace('\n', "\n    "),
        };
        Some(format!("    {name} = {text},\n"))
    };
    let mut arguments: Vec<_> = arguments.as_object().into_iter().flatten().collect();
    arguments.sort_by_key(|(name, _)| *name != "name");
    format!("\n{function}(\n{})\n", arguments.into_iter().filter_map(argument).collect::<String>())
}
