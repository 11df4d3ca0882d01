//! Exposes the local Docker engine behind mutual TLS, as an engine pod would.

use std::sync::Arc;

use berth_tests::docker_socket;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, UnixStream},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::CryptoProvider,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use super::pod::Pod;

/// Serves with the pod's own certificates until the test ends. Returns the loopback port.
pub async fn serve(pod: &Pod) -> u16 {
    assert!(pod.flags.contains_key("tlsverify"));
    berth_shared::install_crypto_provider();
    let crypto = CryptoProvider::get_default().unwrap();
    let file = |flag: &str| pod.path(&pod.flags[flag]);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file("tlscacert")).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto.clone());
    let config = ServerConfig::builder_with_provider(crypto.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(
            vec![CertificateDer::from_pem_file(file("tlscert")).unwrap()],
            PrivateKeyDer::from_pem_file(file("tlskey")).unwrap(),
        );
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

    let (listener, socket) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), docker_socket());
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (handshake, socket) = (acceptor.accept(client), socket.clone());
            tokio::spawn(async move {
                let mut client = handshake.await?;
                copy_bidirectional(&mut client, &mut UnixStream::connect(socket).await?).await
            });
        }
    });
    port
}
