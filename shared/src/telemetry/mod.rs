//! Logs on standard error, and traces over OTLP. Metrics are served by [`crate::server`].

mod fields;
mod json;
mod trace;

use std::{io::IsTerminal, time::Duration};

use anyhow::Result;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Metadata;
use tracing_subscriber::{
    Layer,
    filter::{FilterExt, LevelFilter, Targets, filter_fn},
    fmt::{self, format::debug_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

pub(crate) use self::trace::{TRACEPARENT_HEADER, set_attribute};
pub use self::{
    fields::{record, request_id},
    trace::{set_parent, traceparent},
};

/// An unreachable collector must not hold up an exit for longer.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TelemetryArgs {
    /// How to write the log, which goes to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// What to log: a level (error, warn, info, debug, trace), then any MODULE=LEVEL, with commas
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = parse_levels)]
    pub log_level: Targets,

    /// Send traces to this OpenTelemetry collector, by OTLP over gRPC (often port 4317)
    #[arg(long, value_name = "URL")]
    pub otlp_endpoint: Option<String>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Checks the bare levels first, because `Targets` would take a misspelt level for a module's name
/// and log nothing.
fn parse_levels(text: &str) -> Result<Targets> {
    for level in text.split(',').filter(|part| !part.contains('=')) {
        level.parse::<LevelFilter>()?;
    }
    // The MCP client and the clouds' crates log secrets unmasked, so they are off unless named.
    Ok(format!("rmcp=off,aws_=off,azure_=off,typespec=off,google_cloud=off,{text}").parse()?)
}

/// Keep it until the process ends: dropping it sends the last spans.
pub struct Telemetry {
    traces: Option<SdkTracerProvider>,
}

impl Telemetry {
    /// Must be called once, inside a multi-threaded Tokio runtime.
    pub fn start(service: &'static str, args: &TelemetryArgs) -> Result<Self> {
        crate::install_crypto_provider();
        let endpoint = args.otlp_endpoint.as_deref();
        let traces = endpoint.map(|url| trace::exporter(service, url)).transpose()?;

        // Our spans are enabled at every log level, since they carry the ids. Events are never
        // exported, so a trace holds only span fields.
        let our_spans = filter_fn(is_our_span).with_max_level_hint(LevelFilter::INFO);
        let export = traces.as_ref().map(|traces| {
            tracing_opentelemetry::layer()
                .with_tracer(traces.tracer(service))
                .with_location(false)
                .with_target(false)
                .with_threads(false)
                .with_tracked_inactivity(false)
                .with_filter(our_spans.clone())
        });
        let log = match args.log_format {
            LogFormat::Json => json::JsonLines.boxed(),
            LogFormat::Text => fmt::layer()
                .fmt_fields(debug_fn(|line, field, value| match field.name() {
                    "message" => write!(line, "{value:?} "),
                    name if fields::is_for_exporter(name) => Ok(()),
                    name => write!(line, "{name}={value:?} "),
                }))
                .with_target(false)
                .with_ansi(std::io::stderr().is_terminal())
                .with_writer(std::io::stderr)
                .log_internal_errors(false)
                .boxed(),
        };
        tracing_subscriber::registry()
            .with(fields::SpanFields.with_filter(our_spans.clone()))
            .with(export)
            .with(log.with_filter(args.log_level.clone().or(our_spans)))
            .try_init()?;
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Ok(Self { traces })
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.traces.take().map(|t| t.shutdown_with_timeout(FLUSH_TIMEOUT))
        {
            tracing::warn!(%error, "the last spans were not sent");
        }
    }
}

fn is_our_span(metadata: &Metadata<'_>) -> bool {
    metadata.is_span()
        && metadata.target().starts_with("berth")
        && *metadata.level() <= LevelFilter::INFO
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_level_is_refused() {
        assert!(parse_levels("warn,berth=debug").is_ok());
        assert!(parse_levels("verbose").is_err());
        assert!(parse_levels("berth=loud").is_err());
    }

    #[test]
    fn the_mcp_client_logs_only_if_it_is_named() {
        let logs = |text| parse_levels(text).unwrap().would_enable("rmcp", &tracing::Level::ERROR);
        assert_eq!((logs("trace"), logs("info,rmcp=debug")), (false, true));
    }
}
