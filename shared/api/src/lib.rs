//! Types and stubs generated from `proto/`.

#![allow(clippy::large_enum_variant, reason = "prost chooses the layout")]

/// Every proto with its comments and imports, encoded as a `FileDescriptorSet`.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The orchestrator's API.
pub mod v1 {
    tonic::include_proto!("berth.v1");
}

/// The sandbox service's API.
pub mod sandbox {
    pub mod v1 {
        tonic::include_proto!("berth.sandbox.v1");
    }
}

impl v1::Usage {
    /// The input, cached or not.
    pub fn prompt_tokens(&self) -> i64 {
        self.input_tokens
            .saturating_add(self.cache_read_tokens)
            .saturating_add(self.cache_write_tokens)
    }
}

impl From<v1::LongContextPrices> for v1::Prices {
    fn from(long: v1::LongContextPrices) -> Self {
        let v1::LongContextPrices { input, output, cache_read, cache_write, .. } = long;
        Self { input, output, cache_read, cache_write, long_context: None }
    }
}
