//! Tests the sandbox service's control plane: how sandboxes are managed, as opposed to what runs in
//! them.

mod base_image;
mod churn;
mod discarded_limits;
mod images;
mod isolation;
mod lifecycle;
mod network;
mod open_network;
mod pools;
mod reconcile;
mod secrets;
mod snapshots;

use berth_api::sandbox::v1 as pb;
use berth_tests::{Launch, Service, eventually};

pub use self::snapshots::packs;

/// Makes `greeting-1.0-py3-none-any.whl` in the current directory.
pub const MAKE_WHEEL: &str = r#"
mkdir greeting-1.0.dist-info
echo 'WORD = "hello"' > greeting.py
printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n' > greeting-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > greeting-1.0.dist-info/WHEEL
touch greeting-1.0.dist-info/RECORD
python3 -m zipfile -c greeting-1.0-py3-none-any.whl greeting.py greeting-1.0.dist-info
"#;

/// A service that sweeps constantly and gives orphans no grace period, so anything that it mistakes
/// for an orphan is removed at once.
fn sweeping() -> Launch {
    Launch::sandbox().flag("sweep-interval", "300ms").flag("orphan-grace", "0s")
}

async fn node(service: &Service) -> pb::Node {
    service.sandboxes().get_node(pb::GetNodeRequest {}).await.unwrap().into_inner().node.unwrap()
}

/// The sum of the metric series whose name and labels have this prefix.
async fn metric(service: &Service, prefix: &str) -> f64 {
    let page = service.metrics().await;
    let series = page.lines().filter(|line| line.starts_with(prefix));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Returns once a whole sweep has run since the call.
async fn wait_for_sweep(service: &Service) {
    let sweeps =
        async || metric(service, "berth_sandbox_sweep_seconds_count{outcome=\"ok\"}").await;
    let before = sweeps().await;
    eventually("a sweep", async || (sweeps().await >= before + 2.0).then_some(())).await;
}

async fn nothing_is_left(service: &Service) {
    let is_empty = || service.containers().is_empty() && service.volumes().is_empty();
    eventually("every container and volume to go", async || is_empty().then_some(())).await;
}
