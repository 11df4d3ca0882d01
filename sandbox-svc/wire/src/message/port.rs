//! The TCP ports that the user's programs listen on.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Listener {
    #[prost(uint32, tag = "1")]
    pub port: u32,
    #[prost(string, tag = "2")]
    pub address: String,
}

impl Listener {
    /// Its name in a [`super::Page`], which sorts as its port does.
    pub fn key(&self) -> String {
        format!("{:05}", self.port)
    }
}
