//! The memory limits of Linux's control groups, which Slurm, systemd and containers set.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Headroom, number_after};

/// The names that one version of the interface uses.
struct Version {
    file_system: &'static str,
    /// What marks the hierarchy that has memory. The second version has only one, without a name.
    controller: Option<&'static str>,
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The entries of `memory.stat` for the caches that the kernel drops before it refuses memory.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        file_system: "cgroup",
        controller: Some("memory"),
        limit_files: &["memory.limit_in_bytes"],
        usage_file: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
    Version {
        file_system: "cgroup2",
        controller: None,
        // Beyond `memory.high` a process is not killed, but slowed to a halt.
        limit_files: &["memory.max", "memory.high"],
        usage_file: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

/// What is left in a process's group and in each one above it that has a limit, from the texts of its `cgroup` and
/// `mountinfo` under `/proc`.
pub fn headrooms(memberships: &str, mounts: &str) -> Vec<Headroom> {
    let mut all = Vec::new();
    for version in &VERSIONS {
        let Some(group) = version.group(memberships) else { continue };
        for mount in mounts.lines().filter_map(|line| version.mount(line)) {
            // A container often sees only its own part of the hierarchy.
            let Ok(below_root) = group.strip_prefix(&mount.root) else { continue };
            for ancestor in below_root.ancestors() {
                if let Some(bytes) = version.left_in(&mount.point.join(ancestor)) {
                    let name = PathBuf::from_iter(mount.root.join(ancestor).components());
                    all.push(Headroom { bytes: bytes as f64, limit: format!("in the cgroup {}", name.display()) });
                }
            }
        }
    }
    all
}

struct Mount {
    /// The group that appears at `point`.
    root: PathBuf,
    point: PathBuf,
}

impl Version {
    /// From lines of the form `4:memory:/slurm/job_7`.
    fn group<'a>(&self, memberships: &'a str) -> Option<&'a Path> {
        for line in memberships.lines() {
            let (_number, rest) = line.split_once(':')?;
            let (controllers, group) = rest.split_once(':')?;
            if controllers.split(',').any(|name| name == self.controller.unwrap_or_default()) {
                return Some(Path::new(group));
            }
        }
        None
    }

    /// From a line of the form `40 36 0:36 ROOT POINT rw - FILE_SYSTEM SOURCE OPTIONS`.
    fn mount(&self, line: &str) -> Option<Mount> {
        let (place, kind) = line.split_once(" - ")?;
        let [_, _, _, root, point, ..] = Vec::from_iter(place.split(' '))[..] else { return None };
        let [file_system, _, options] = Vec::from_iter(kind.split(' '))[..] else { return None };
        let has_memory = self.controller.is_none_or(|name| options.split(',').any(|option| option == name));
        let unescaped = |path: &str| PathBuf::from(path.replace("\\040", " ").replace("\\134", "\\"));
        (file_system == self.file_system && has_memory)
            .then(|| Mount { root: unescaped(root), point: unescaped(point) })
    }

    /// `None` for a group without a limit.
    fn left_in(&self, folder: &Path) -> Option<u64> {
        let text = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let number = |name: &str| text(name).trim().parse::<u64>().ok();
        let statistics = text("memory.stat");
        // The first version also tells of a limit on a group that lies above the mount.
        let inherited = number_after(&statistics, "hierarchical_memory_limit");
        let limit = self.limit_files.iter().filter_map(|name| number(name)).chain(inherited).min()?;
        let reclaimable: u64 = self.reclaimable.iter().filter_map(|name| number_after(&statistics, name)).sum();
        let used = number(self.usage_file).unwrap_or(0).saturating_sub(reclaimable);
        Some(limit.saturating_sub(used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tightest headroom in a hierarchy with these files. `mount` has `POINT` in place of its folder.
    fn tightest(memberships: &str, mount: &str, files: &[(&str, &str)]) -> Option<Headroom> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            crate::util::files::write_atomically(&folder.path().join(name), content.as_bytes()).unwrap();
        }
        let mounts = mount.replace("POINT", &folder.path().to_str().unwrap().replace(' ', "\\040"));
        headrooms(memberships, &mounts).into_iter().min_by(|a, b| a.bytes.total_cmp(&b.bytes))
    }

    fn left(bytes: f64, group: &str) -> Option<Headroom> {
        Some(Headroom { bytes, limit: format!("in the cgroup {group}") })
    }

    const UNIFIED: &str = "30 25 0:26 / POINT rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    #[test]
    fn the_limit_of_a_job_binds_its_tasks_and_its_caches_count_as_free() {
        let files = [
            ("job/memory.max", "3000\n"),
            ("job/memory.current", "2900\n"),
            (
                "job/memory.stat",
                "anon 400\nfile 2450\nshmem 150\ninactive_file 2000\nactive_file 300\nslab_reclaimable 50\n",
            ),
            ("job/task/memory.max", "max\n"),
            ("job/other/memory.max", "10\n"),
        ];
        assert_eq!(tightest("0::/job/task\n", UNIFIED, &files), left(2450.0, "/job"));
        assert_eq!(tightest("0::/elsewhere\n", UNIFIED, &files), None);
    }

    #[test]
    fn a_full_group_leaves_nothing() {
        let files = [("unit/memory.max", "max"), ("unit/memory.high", "500"), ("unit/memory.current", "520")];
        assert_eq!(tightest("0::/unit", UNIFIED, &files), left(0.0, "/unit"));
    }

    #[test]
    fn the_first_version_is_read_below_the_root_of_a_containers_mount() {
        let memberships = "5:cpu,cpuacct:/other\n4:memory:/docker/7/step\n0::/\n";
        let mount = "40 36 0:36 /docker/7 POINT ro - cgroup cgroup rw,memory";
        let mut files = vec![
            ("memory.limit_in_bytes", "9223372036854771712"),
            ("step/memory.limit_in_bytes", "5000"),
            ("step/memory.usage_in_bytes", "4000"),
            ("step/memory.stat", "inactive_file 1\ntotal_inactive_file 2500\ntotal_active_file 500\n"),
        ];
        assert_eq!(tightest(memberships, mount, &files), left(4000.0, "/docker/7/step"));
        files.push(("memory.stat", "hierarchical_memory_limit 3500\n"));
        assert_eq!(tightest(memberships, mount, &files), left(3500.0, "/docker/7"));
    }
}
