//! A real Kubernetes API server on loopback. It has no nodes, so it runs no pods.

use std::{
    io::{Seek, Write},
    process::Command,
};

use berth_tests::{Certificates, Port, Process, isolated, run, tool};
use serde_json::Value;
use tempfile::TempDir;

pub struct Cluster {
    api_server: Process,
    _etcd: Process,
    ports: [Port; 3],
    certificates: Certificates,
    directory: TempDir,
}

impl Cluster {
    pub async fn start() -> Self {
        let (directory, certificates) = (TempDir::new().unwrap(), Certificates::new());
        let ports = [(); 3].map(|()| Port::reserve());
        let [store, peer] = [1, 2].map(|index| format!("http://{}", ports[index].address()));
        let spawn = |program: &str, arguments: String| {
            let mut command = isolated(tool(program));
            Process::spawn(command.args(arguments.split_whitespace()).current_dir(&directory))
        };
        let etcd = spawn(
            "etcd",
            format!(
                "--listen-client-urls={store} --advertise-client-urls={store} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} \
                 --initial-cluster=default={peer}"
            ),
        );
        let Certificates { ca, server_cert, server_key, .. } = &certificates;
        let [ca, cert, key] = [ca, server_cert, server_key].map(|path| path.display());
        // A controller normally creates service accounts, and this cluster runs none.
        let api_server = spawn(
            "kube-apiserver",
            format!(
                "--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={} \
                 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
                 --tls-cert-file={cert} --tls-private-key-file={key} --client-ca-file={ca} \
                 --anonymous-auth=false --allow-privileged --service-cluster-ip-range=10.96.0.0/24 \
                 --service-account-issuer=test --service-account-key-file={cert} \
                 --service-account-signing-key-file={key} \
                 --disable-admission-plugins=ServiceAccount",
                ports[0].number()
            ),
        );
        let mut cluster = Self { api_server, _etcd: etcd, ports, certificates, directory };
        let mut ask = cluster.kubectl("get --raw /readyz", "");
        cluster.api_server.wait_until(async || ask.output().unwrap().status.success()).await;
        cluster
    }

    /// Runs `kubectl ARGUMENTS` with `input` as its standard input. It is configured for this
    /// cluster only.
    pub fn kubectl(&self, arguments: &str, input: &str) -> Command {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind()).unwrap();
        let mut kubectl = isolated(tool("kubectl"));
        kubectl.env("HOME", self.directory.path()).current_dir(berth_tests::repository());
        kubectl.arg(format!("--server=https://{}", self.ports[0].address()));
        kubectl.arg("--certificate-authority").arg(&self.certificates.ca);
        kubectl.arg("--client-certificate").arg(&self.certificates.client_cert);
        kubectl.arg("--client-key").arg(&self.certificates.client_key);
        kubectl.arg("--warnings-as-errors").args(arguments.split(' ')).stdin(stdin);
        kubectl
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&run(&mut self.kubectl(&format!("get {what} -o json"), ""))).unwrap()
    }
}
