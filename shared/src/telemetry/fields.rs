//! Keeps each span's fields, for the JSON log and for the request id of outgoing calls.

use std::fmt::Debug;

use serde_json::Value;
use tracing::{
    Span, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, Registry, layer::Context, registry::LookupSpan};

/// Fills a field of the current span. A call's span has `tenant`, `session_id` and `sandbox_id`.
pub fn record(field: &'static str, value: &str) {
    Span::current().record(field, value);
}

/// The `request_id` of the nearest enclosing span that has one.
pub fn request_id() -> Option<String> {
    Span::current().with_subscriber(|(id, dispatch)| {
        dispatch.downcast_ref::<Registry>()?.span(id)?.scope().find_map(|span| {
            let extensions = span.extensions();
            let Fields(fields) = extensions.get()?;
            let (_, value) = fields.iter().find(|(name, _)| *name == "request_id")?;
            value.as_str().map(str::to_owned)
        })
    })?
}

/// Whether a field is meant only for exported traces. It would be noise on every log line.
pub fn is_for_exporter(field: &str) -> bool {
    field.starts_with("otel.") || field.starts_with("gen_ai.")
}

#[derive(Default)]
pub struct Fields(pub Vec<(&'static str, Value)>);

impl Fields {
    pub fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        if !is_for_exporter(name) {
            self.0.retain(|(known, _)| *known != name);
            self.0.push((name, value.into()));
        }
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set(field.name(), format!("{value:?}"));
    }
}

/// The layer that stores each span's [`Fields`] in its extensions.
pub struct SpanFields;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for SpanFields {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }
}
