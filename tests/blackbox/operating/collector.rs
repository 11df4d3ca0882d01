//! An OpenTelemetry collector for tests, which keeps the spans that it receives.

use std::sync::{Arc, Mutex};

use berth_tests::Port;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value::Value},
    trace::v1::Span,
};
use tonic::{Request, Response, Status, transport::server::TcpIncoming};

#[derive(Clone)]
pub struct Collector {
    port: Arc<Port>,
    spans: Arc<Mutex<Vec<(String, Span)>>>,
}

impl Collector {
    pub fn start() -> Self {
        let collector = Self { port: Arc::new(Port::reserve()), spans: Arc::default() };
        let incoming = TcpIncoming::bind(collector.port.address()).unwrap();
        let service = TraceServiceServer::new(collector.clone());
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        collector
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.port.address())
    }

    /// Each span, paired with the name of the service that sent it.
    pub fn spans(&self) -> Vec<(String, Span)> {
        self.spans.lock().unwrap().clone()
    }
}

pub fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    match attributes.iter().find(|pair| pair.key == key)?.value.clone()?.value? {
        Value::StringValue(text) => Some(text),
        Value::IntValue(number) => Some(number.to_string()),
        other => Some(format!("{other:?}")),
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let service = attribute(&batch.resource.unwrap().attributes, "service.name").unwrap();
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.spans.lock().unwrap().extend(spans.map(|span| (service.clone(), span)));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
