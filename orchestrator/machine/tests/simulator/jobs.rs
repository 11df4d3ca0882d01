//! The tool calls that models and cells make. Each has a label that starts with a unique name, so
//! that the audit can recognise it whatever ids the machine gives it.

use serde_json::{Value, json};

use crate::secrets;
use crate::world::{World, pick};

/// Words that policies and guardrails look for.
pub const RISKY: &str = "risky";
pub const FORBIDDEN: &str = "forbidden";
/// How the names of calls from cells start.
pub const NESTED: &str = "nested";

#[derive(Clone)]
pub struct Job {
    pub tool: &'static str,
    pub label: String,
}

impl Job {
    pub fn from_model(world: &mut World) -> Self {
        let job = Self::random(world, "job");
        if world.chance(0.35) { Self { tool: "python", ..job } } else { job }
    }

    pub fn from_cell(world: &mut World) -> Self {
        Self::random(world, NESTED)
    }

    fn random(world: &mut World, kind: &str) -> Self {
        let tools = [
            "bash",
            "bash",
            "bash",
            "write",
            "read",
            "read",
            "web_fetch",
            "lookup",
            "crm__update",
            "crm__search",
        ];
        let mut label = format!("{} {}", world.name(kind), word(world));
        if world.chance(world.secrecy) {
            // Sometimes the author has copied the placeholder from an earlier message.
            let secret =
                if world.chance(0.7) { secrets::SECRET.into() } else { secrets::placeholder() };
            label = format!("{label} {secret}");
        }
        let tool = if world.chance(world.delegation) {
            "spawn_agent"
        } else if world.has_memory && world.chance(0.15) {
            "memory_save"
        } else {
            pick(&mut world.rng, tools)
        };
        Self { tool, label }
    }

    pub fn arguments(&self) -> String {
        arguments(self.tool, &self.label)
    }
}

pub fn word(world: &mut World) -> &'static str {
    pick(&mut world.rng, ["plain", "plain", "plain", "plain", RISKY, RISKY, FORBIDDEN])
}

pub fn arguments(tool: &str, label: &str) -> String {
    match tool {
        "bash" => match name(label).bytes().last().unwrap_or_default() % 5 {
            0 => json!({ "command": label, "run_in_background": true, "wait_ms": 0 }),
            1 => json!({ "command": label, "wait_ms": 1 }),
            _ => json!({ "command": label }),
        },
        "python" => json!({ "code": label }),
        "read" => json!({ "file_path": label }),
        "write" => json!({ "file_path": label, "content": "" }),
        "web_fetch" => json!({ "url": label }),
        "memory_save" => json!({ "text": label }),
        // The name's number picks the options, so that they survive a hook's rewrite.
        "spawn_agent" => {
            let number = name(label).bytes().last().unwrap_or_default();
            let workspace = if number.is_multiple_of(3) { "fork" } else { "shared" };
            json!({ "prompt": label, "background": number.is_multiple_of(2), "workspace": workspace })
        }
        _ => json!({ "label": label }),
    }
    .to_string()
}

/// `None` for a call that starts nothing, such as a wait for a cell.
pub fn label(arguments_json: &str) -> Option<String> {
    let arguments: Value = serde_json::from_str(arguments_json).ok()?;
    let fields = ["command", "code", "file_path", "url", "prompt", "text", "label"];
    fields.into_iter().find_map(|field| arguments[field].as_str()).map(Into::into)
}

pub fn name(label: &str) -> &str {
    label.split_once(' ').map_or(label, |(name, _)| name)
}

pub fn is_read_only(tool: &str) -> bool {
    matches!(tool, "read" | "web_fetch" | "crm__search")
}

/// What a job returns.
pub fn output(label: &str) -> String {
    format!("output of {}", name(label))
}

/// Whether a result holds the output of any job but this one.
pub fn is_output_of_another(text: &str, label: &str) -> bool {
    text.contains(&output("")) && !text.contains(&output(label))
}
