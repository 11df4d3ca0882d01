//! Carries a trace across calls, tasks and restarts as a W3C `traceparent`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use opentelemetry::{KeyValue, propagation::TextMapPropagator};
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::client::{Connector, Credentials};

pub const TRACEPARENT_HEADER: &str = "traceparent";

/// The current span's place in its trace. Empty when no traces are exported.
pub fn traceparent() -> String {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
    headers.remove(TRACEPARENT_HEADER).unwrap_or_default()
}

/// Makes `span` continue the trace in `traceparent`, if that is valid. Call it before the span is
/// entered.
pub fn set_parent(span: &Span, traceparent: &str) {
    if !traceparent.is_empty() {
        let headers = HashMap::from([(TRACEPARENT_HEADER.to_owned(), traceparent.to_owned())]);
        // Fails when no traces are exported, and then there is nothing to continue.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
}

/// Sets an attribute that appears in the trace but not in the log.
pub fn set_attribute(span: &Span, key: &'static str, value: &'static str) {
    span.set_attribute(key, value);
}

pub fn exporter(service: &'static str, url: &str) -> Result<SdkTracerProvider> {
    let channel =
        Connector::new(&Credentials::default())?.transport(url, None).context("--otlp-endpoint")?;
    let exporter = SpanExporter::builder().with_tonic().with_channel(channel).build()?;
    let resource = Resource::builder()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .build();
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}
