//! Writes the log as one flat JSON object per line. The fields of enclosing spans are at the top
//! level, so `session_id` is under the same key on every line. Each key appears once, with the
//! innermost value, and fields meant only for traces are left out.

use std::{io::Write, time::SystemTime};

use serde_json::Value;
use tracing::{Event, Subscriber};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::fields::Fields;

pub struct JsonLines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line = Fields::default();
        line.set("time", humantime::format_rfc3339_micros(SystemTime::now()).to_string());
        line.set("level", event.metadata().level().as_str());
        line.set("target", event.metadata().target());
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(Fields(fields)) = span.extensions().get() {
                fields.iter().for_each(|(name, value)| line.set(name, value.clone()));
            }
        }
        event.record(&mut line);
        let text = format!("{}\n", Value::from_iter(line.0));
        // There is nowhere left to report that the log cannot be written.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}
