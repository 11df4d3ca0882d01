//! Simulates a kubelet for a workload's container: works out its arguments, environment variables
//! and mounted files. Paths are mapped into a temporary directory, and hosts to loopback.

use std::{collections::BTreeMap, path::PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD};
use berth_tests::{Launch, unique_name};
use serde_json::Value;
use tempfile::TempDir;

use super::cluster::Cluster;

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub struct Pod {
    /// The value of each `--flag=value`, and of each variable, as the container would see them.
    pub flags: BTreeMap<String, String>,
    pub variables: BTreeMap<String, String>,
    pub spec: Value,
    root: TempDir,
}

impl Pod {
    /// The first replica of `workload`, such as `deployment/berth`.
    pub fn of(cluster: &Cluster, namespace: &str, workload: &str) -> Self {
        let spec =
            cluster.get(&format!("{workload} -n {namespace}"))["spec"]["template"]["spec"].take();
        let data = |kind: &str, name: &Value| -> BTreeMap<String, String> {
            let mut found = cluster.get(&format!("{kind}/{} -n {namespace}", text(name)));
            let data: Option<BTreeMap<_, String>> =
                serde_json::from_value(found["data"].take()).unwrap();
            let decode = |value| match kind {
                "secret" => String::from_utf8(STANDARD.decode(value).unwrap()).unwrap(),
                _ => value,
            };
            data.into_iter().flatten().map(|(key, value)| (key, decode(value))).collect()
        };
        let root = TempDir::new().unwrap();
        let mut pod = Self { flags: BTreeMap::new(), variables: BTreeMap::new(), spec, root };
        let container = pod.container().clone();

        for source in items(&container["envFrom"]) {
            pod.variables.extend(match source.get("secretRef") {
                Some(secret) => data("secret", &secret["name"]),
                None => data("configmap", &source["configMapRef"]["name"]),
            });
        }
        for variable in items(&container["env"]) {
            let source = &variable["valueFrom"];
            let value = match (source.get("secretKeyRef"), source["fieldRef"]["fieldPath"].as_str())
            {
                (Some(secret), _) => data("secret", &secret["name"])[text(&secret["key"])].clone(),
                _ if source.get("configMapKeyRef").is_some() => {
                    let entry = &source["configMapKeyRef"];
                    data("configmap", &entry["name"])[text(&entry["key"])].clone()
                }
                (_, Some("metadata.name")) => unique_name(),
                (_, Some("metadata.labels['apps.kubernetes.io/pod-index']")) => "0".to_owned(),
                _ => pod.expand(text(&variable["value"])),
            };
            pod.variables.insert(text(&variable["name"]).to_owned(), value);
        }
        for argument in items(&container["args"]).skip(1) {
            let argument = pod.expand(text(argument));
            let (flag, value) = argument.split_once('=').unwrap_or((&argument, ""));
            pod.flags.insert(flag.strip_prefix("--").unwrap().to_owned(), value.to_owned());
        }
        for mount in items(&container["volumeMounts"]) {
            let directory = pod.path(text(&mount["mountPath"]));
            std::fs::create_dir_all(&directory).unwrap();
            let volume = items(&pod.spec["volumes"]).find(|volume| volume["name"] == mount["name"]);
            let Some(secret) = volume.and_then(|volume| volume.get("secret")) else { continue };
            for (key, content) in data("secret", &secret["secretName"]) {
                let name = match secret.get("items") {
                    Some(chosen) => {
                        items(chosen).find(|i| i["key"] == *key).map(|i| text(&i["path"]))
                    }
                    None => Some(key.as_str()),
                };
                name.into_iter().for_each(|n| std::fs::write(directory.join(n), &content).unwrap());
            }
        }
        pod
    }

    pub fn container(&self) -> &Value {
        &self.spec["containers"][0]
    }

    /// Where the container's `path` is on this machine.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path.trim_start_matches('/'))
    }

    /// Gives `launch` the container's settings and no others, except for the ports that it listens
    /// on. `hosts` says what replaces each host of the cluster.
    pub fn configure(&self, launch: Launch, hosts: &[(&str, String)]) -> Launch {
        let localise = |value: &String| {
            let value = hosts.iter().fold(value.clone(), |v, (host, local)| v.replace(host, local));
            assert!(!value.contains(".svc"), "the test must replace the host in {value}");
            if value.starts_with('/') { self.path(&value).display().to_string() } else { value }
        };
        let launch =
            ["warm", "database", "data-dir", "instance"].iter().fold(launch, |l, f| l.without(f));
        let flags = self.flags.iter().filter(|(flag, _)| !flag.ends_with("listen"));
        flags
            .fold(launch, |launch, (flag, value)| match value.as_str() {
                "" => launch.switch(flag),
                _ => launch.flag(flag, localise(value)),
            })
            .envs(self.variables.iter().map(|(name, value)| (name, localise(value))))
    }

    fn expand(&self, text: &str) -> String {
        let expand =
            |text: String, (name, value): (_, &String)| text.replace(&format!("$({name})"), value);
        self.variables.iter().fold(text.to_owned(), expand)
    }
}
