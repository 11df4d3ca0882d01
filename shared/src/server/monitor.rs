//! The unauthenticated port for Prometheus and health probes. It stays up until the process exits,
//! so a shutdown can be observed there.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use axum::routing::get;
use http::{StatusCode, header::CONTENT_TYPE};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tonic::{service::Routes, transport::server::TcpIncoming};

/// Histogram buckets that cover everything from a fast command to a long turn.
const SECONDS_BUCKETS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
    120.0, 300.0, 900.0, 3600.0,
];

/// How often samples are aggregated into buckets. They accumulate in the recorder until then, even
/// if nothing scrapes it.
const AGGREGATION_INTERVAL: Duration = Duration::from_secs(5);

pub struct Monitor {
    incoming: TcpIncoming,
    metrics: PrometheusHandle,
}

impl Monitor {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let incoming = super::listen("--monitor-listen", address)?;
        let metrics = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS_BUCKETS)?
            .install_recorder()?;
        metrics::gauge!("berth_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
        tracing::info!(address = %incoming.local_addr()?, "serving metrics and health");
        Ok(Self { incoming, metrics })
    }

    pub fn spawn(self, health: Routes) {
        let metrics = self.metrics.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(AGGREGATION_INTERVAL).await;
                metrics.run_upkeep();
            }
        });

        let render = async move || {
            let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
            metrics::gauge!("berth_tasks").set(tasks as f64);
            ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.metrics.render())
        };
        let routes = health
            .into_axum_router()
            .route("/metrics", get(render))
            .fallback(StatusCode::NOT_FOUND);
        let serving = tonic::transport::Server::builder()
            .accept_http1(true)
            .add_routes(routes.into())
            .serve_with_incoming(self.incoming);
        tokio::spawn(async {
            if let Err(error) = serving.await {
                tracing::error!(%error, "the monitoring port stopped");
            }
        });
    }
}
