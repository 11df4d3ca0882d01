//! A throwaway S3 server on loopback: SeaweedFS, which checks signatures.

use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;

use super::{Port, Process, isolated, tool};

const PORT_FLAGS: [&str; 8] = [
    "s3.port",
    "s3.port.grpc",
    "filer.port",
    "filer.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
];

const CREDENTIALS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "berth-test"), ("AWS_SECRET_ACCESS_KEY", "berth-test-secret")];

/// Has one bucket, `berth`.
pub struct S3 {
    server: Process,
    ports: [Port; 8],
    directory: TempDir,
}

impl S3 {
    pub async fn start() -> Self {
        let ports = PORT_FLAGS.map(|_| Port::reserve());
        let directory = TempDir::new().expect("a temporary directory");
        let mut s3 =
            Self { server: Process::spawn(&mut server(&ports, &directory)), ports, directory };
        s3.wait_until_ready().await;
        s3
    }

    /// The environment variables that point a service at this server.
    pub fn variables(&self) -> Vec<(String, String)> {
        let endpoint = self.url("s3.port");
        let place =
            [("AWS_ENDPOINT", &*endpoint), ("AWS_ALLOW_HTTP", "true"), ("AWS_REGION", "us-east-1")];
        CREDENTIALS
            .iter()
            .chain(&place)
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect()
    }

    pub fn address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    pub fn stop(&mut self) {
        self.server.kill();
    }

    pub async fn restart(&mut self) {
        self.server.replace(&mut server(&self.ports, &self.directory));
        self.wait_until_ready().await;
    }

    fn url(&self, flag: &str) -> String {
        let index = PORT_FLAGS.iter().position(|known| *known == flag).expect("a port flag");
        format!("http://{}", self.ports[index].address())
    }

    /// A bucket is a folder of the filer, so one write both makes it and shows that storage is up.
    async fn wait_until_ready(&mut self) {
        berth_shared::install_crypto_provider();
        let client = reqwest::Client::builder().no_proxy().build().expect("an HTTP client");
        let (file, s3) = (self.url("filer.port") + "/buckets/berth/ready", self.url("s3.port"));
        let ready = async || {
            let written = client.put(&file).body("ready").send().await;
            written.is_ok_and(|reply| reply.status().is_success())
                && client.get(&s3).send().await.is_ok()
        };
        self.server.wait_until(ready).await;
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        // No flag moves these sockets out of /tmp.
        for (flag, port) in PORT_FLAGS.iter().zip(&self.ports) {
            let name = flag.replace(".port.", "-");
            let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{name}-{}.sock", port.number()));
        }
    }
}

fn server(ports: &[Port], directory: &TempDir) -> Command {
    let settings = "server -s3 -dir=. -ip=127.0.0.1 -master.peers=none -master.telemetry=false \
                    -master.volumeSizeLimitMB=256 -volume.max=32 -volume.minFreeSpace=0 \
                    -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock";
    let ports =
        PORT_FLAGS.iter().zip(ports).map(|(flag, port)| format!("-{flag}={}", port.number()));
    let mut weed = isolated(tool("weed"));
    weed.args(settings.split_whitespace()).args(ports).envs(CREDENTIALS).current_dir(directory);
    weed
}
