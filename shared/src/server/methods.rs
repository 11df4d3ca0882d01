//! The API's methods, and the name that a call has in logs and metrics.

use std::{collections::HashMap, sync::Arc};

use axum::extract::{MatchedPath, Request};
use prost::Message;

use super::dispatch::is_grpc;

const HTTP_METHODS: [&str; 7] = ["DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"];

/// For each method's name, whether it streams both ways.
#[derive(Clone)]
pub struct Methods(Arc<HashMap<Arc<str>, bool>>);

impl Methods {
    pub fn of_api() -> anyhow::Result<Self> {
        let mut methods = HashMap::new();
        for file in prost_types::FileDescriptorSet::decode(berth_api::FILE_DESCRIPTOR_SET)?.file {
            for service in &file.service {
                for rpc in &service.method {
                    let name = format!("{}.{}/{}", file.package(), service.name(), rpc.name());
                    methods.insert(name.into(), rpc.client_streaming() && rpc.server_streaming());
                }
            }
        }
        Ok(Self(Arc::new(methods)))
    }

    /// An RPC's name, or an HTTP route's pattern. Anything else is "unknown", so that a caller cannot
    /// create an unbounded number of series.
    pub fn label(&self, request: &Request) -> Arc<str> {
        let path = request.uri().path().trim_start_matches('/');
        if let Some((name, _)) = self.0.get_key_value(path) {
            return name.clone();
        }
        let method = request.method().as_str();
        match request.extensions().get::<MatchedPath>() {
            Some(route) if !is_grpc(request) && HTTP_METHODS.contains(&method) => {
                format!("{method} {}", route.as_str()).into()
            }
            _ => "unknown".into(),
        }
    }

    pub fn streams_both_ways(&self, path: &str) -> bool {
        self.0.get(path.trim_start_matches('/')) == Some(&true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_apis_methods_become_labels() {
        let methods = Methods::of_api().unwrap();
        let label = |path: &str| methods.label(&Request::get(path).body(().into()).unwrap());
        assert_eq!(&*label("/berth.v1.SessionService/RunTask"), "berth.v1.SessionService/RunTask");
        assert_eq!(&*label("/berth.v1.SessionService/Invented"), "unknown");
    }
}
