//! A server that records the deliveries that it gets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::{HeaderMap, StatusCode};
use berth_tests::{Service, eventually};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::managed::run_sdk;

/// In place of a status: never answer.
pub const SILENCE: u16 = 0;

#[derive(Clone, Debug)]
pub struct Post {
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Post {
    pub fn id(&self) -> &str {
        &self.headers["webhook-id"]
    }

    pub fn data(&self) -> Value {
        serde_json::from_str::<Value>(&self.body).unwrap()["data"].take()
    }
}

pub struct Receiver {
    pub url: String,
    status: Arc<AtomicU16>,
    posts: Arc<Mutex<Vec<Post>>>,
}

impl Receiver {
    pub async fn answering(status: u16) -> Self {
        Self::pointing_to(status, "/").await
    }

    /// Every answer has this `location` header.
    pub async fn pointing_to(status: u16, location: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/events", listener.local_addr().unwrap());
        let receiver = Self { url, status: Arc::new(status.into()), posts: Arc::default() };
        let (status, posts) = (receiver.status.clone(), receiver.posts.clone());
        let location = [("location", location.to_owned())];
        let receive = move |headers: HeaderMap, body: String| async move {
            let headers = headers
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()));
            let status = status.load(Ordering::SeqCst);
            posts.lock().push(Post { headers: headers.collect(), body });
            if status == SILENCE {
                std::future::pending::<()>().await;
            }
            (StatusCode::from_u16(status).unwrap(), location, "the receiver's own words")
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());
        receiver
    }

    pub fn answer(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    pub fn posts(&self) -> Vec<Post> {
        self.posts.lock().clone()
    }

    /// Waits for at least `count` posts, and returns all so far.
    pub async fn until(&self, count: usize) -> Vec<Post> {
        let enough = async || Some(self.posts()).filter(|posts| posts.len() >= count);
        eventually(&format!("{count} posts"), enough).await
    }
}

/// Has Anthropic's SDK parse the posts, and verify each with the `valid` secrets and no `invalid` one.
pub async fn verify(berth: &mut Service, posts: &[Post], valid: &[&str], invalid: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let posts = Vec::from_iter(posts.iter().map(|post| (&post.headers, &post.body)));
    serde_json::to_writer(&file, &posts).unwrap();
    let arguments = [file.path().to_str().unwrap(), &valid.join(" "), &invalid.join(" ")];
    run_sdk(berth, "webhooks.verify", &arguments).await;
}
