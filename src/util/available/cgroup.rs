//! The memory limits of Linux's control groups (cgroups), which Slurm, systemd and containers set.

use std::fs;
use std::path::{Path, PathBuf};

use super::headroom::Headroom;
use super::proc_file::number_after;

/// The names that one version of the cgroup interface uses.
struct CgroupVersion {
    file_system: &'static str,
    /// The controller that marks the hierarchy for memory. Version 2 has a single hierarchy, without a name.
    controller: Option<&'static str>,
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The entries of `memory.stat` for the caches that the kernel drops before it refuses memory.
    reclaimable_stats: &'static [&'static str],
}

const CGROUP_V1: CgroupVersion = CgroupVersion {
    file_system: "cgroup",
    controller: Some("memory"),
    limit_files: &["memory.limit_in_bytes"],
    usage_file: "memory.usage_in_bytes",
    reclaimable_stats: &["total_active_file", "total_inactive_file"],
};

const CGROUP_V2: CgroupVersion = CgroupVersion {
    file_system: "cgroup2",
    controller: None,
    // Beyond `memory.high` a process is not killed, but slowed to a halt.
    limit_files: &["memory.max", "memory.high"],
    usage_file: "memory.current",
    reclaimable_stats: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// A mount of a cgroup hierarchy.
struct Mount {
    /// The cgroup that appears at `mount_point`.
    root: PathBuf,
    mount_point: PathBuf,
}

/// Returns the memory that is left in a process's cgroup and in each of its ancestors, for those that have a limit.
///
/// The arguments are the texts of `/proc/self/cgroup` and `/proc/self/mountinfo`.
pub fn headrooms(memberships: &str, mountinfo: &str) -> Vec<Headroom> {
    let mut headrooms = Vec::new();
    for version in [CGROUP_V1, CGROUP_V2] {
        let Some(cgroup) = version.find_cgroup(memberships) else { continue };
        for mount in mountinfo.lines().filter_map(|line| version.parse_mount(line)) {
            // A container often sees only its own part of the hierarchy.
            let Ok(below_root) = cgroup.strip_prefix(&mount.root) else { continue };
            for ancestor in below_root.ancestors() {
                let Some(bytes) = version.available_bytes(&mount.mount_point.join(ancestor)) else { continue };
                // Collecting the components drops a trailing slash.
                let name: PathBuf = mount.root.join(ancestor).components().collect();
                headrooms.push(Headroom { bytes: bytes as f64, limit: format!("in the cgroup {}", name.display()) });
            }
        }
    }
    headrooms
}

impl CgroupVersion {
    /// Returns the process's cgroup for memory, given lines of the form `4:memory:/slurm/job_7`.
    fn find_cgroup<'a>(&self, memberships: &'a str) -> Option<&'a Path> {
        let wanted = self.controller.unwrap_or_default();
        for line in memberships.lines() {
            let (_hierarchy_id, rest) = line.split_once(':')?;
            let (controllers, cgroup) = rest.split_once(':')?;
            if controllers.split(',').any(|controller| controller == wanted) {
                return Some(Path::new(cgroup));
            }
        }
        None
    }

    /// Parses a line of the form `40 36 0:36 ROOT MOUNT_POINT rw - FILE_SYSTEM SOURCE OPTIONS`.
    ///
    /// Returns `None` unless it mounts this version's hierarchy for memory.
    fn parse_mount(&self, line: &str) -> Option<Mount> {
        let (mount_fields, file_system_fields) = line.split_once(" - ")?;
        let mount_fields: Vec<&str> = mount_fields.split(' ').collect();
        let file_system_fields: Vec<&str> = file_system_fields.split(' ').collect();
        let [_id, _parent_id, _device, root, mount_point, ..] = mount_fields[..] else { return None };
        let [file_system, _source, options] = file_system_fields[..] else { return None };

        let controls_memory = self.controller.is_none_or(|name| options.split(',').any(|option| option == name));
        if file_system != self.file_system || !controls_memory {
            return None;
        }
        Some(Mount { root: unescape_path(root), mount_point: unescape_path(mount_point) })
    }

    /// Returns the bytes that are left in the cgroup at `dir`, or `None` if it has no limit.
    fn available_bytes(&self, dir: &Path) -> Option<u64> {
        let read_text = |name: &str| fs::read_to_string(dir.join(name)).unwrap_or_default();
        let read_number = |name: &str| read_text(name).trim().parse::<u64>().ok();
        let stats = read_text("memory.stat");

        let mut limits: Vec<u64> = self.limit_files.iter().filter_map(|name| read_number(name)).collect();
        // Version 1 also tells of a limit on a cgroup that lies above the mount.
        if let Some(inherited_limit) = number_after(&stats, "hierarchical_memory_limit") {
            limits.push(inherited_limit);
        }
        let limit = limits.into_iter().min()?;
        let reclaimable: u64 = self.reclaimable_stats.iter().filter_map(|name| number_after(&stats, name)).sum();
        let used = read_number(self.usage_file).unwrap_or(0).saturating_sub(reclaimable);
        Some(limit.saturating_sub(used))
    }
}

/// Undoes the octal escapes of spaces and backslashes in `mountinfo`.
fn unescape_path(path: &str) -> PathBuf {
    PathBuf::from(path.replace("\\040", " ").replace("\\134", "\\"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::files::write_atomically;

    const V2_MOUNT: &str = "30 25 0:26 / POINT rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    /// Returns the tightest headroom in a hierarchy with these files. `mount` has `POINT` in place of its folder.
    fn tightest(memberships: &str, mount: &str, files: &[(&str, &str)]) -> Option<Headroom> {
        let dir = tempfile::tempdir().unwrap();
        for (name, content) in files {
            write_atomically(&dir.path().join(name), content.as_bytes()).unwrap();
        }
        let mountinfo = mount.replace("POINT", &dir.path().to_str().unwrap().replace(' ', "\\040"));
        headrooms(memberships, &mountinfo).into_iter().min_by(|a, b| a.bytes.total_cmp(&b.bytes))
    }

    fn in_cgroup(bytes: f64, cgroup: &str) -> Option<Headroom> {
        Some(Headroom { bytes, limit: format!("in the cgroup {cgroup}") })
    }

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
        assert_eq!(tightest("0::/job/task\n", V2_MOUNT, &files), in_cgroup(2450.0, "/job"));
        assert_eq!(tightest("0::/elsewhere\n", V2_MOUNT, &files), None);
    }

    #[test]
    fn a_full_cgroup_leaves_nothing() {
        let files = [("unit/memory.max", "max"), ("unit/memory.high", "500"), ("unit/memory.current", "520")];
        assert_eq!(tightest("0::/unit", V2_MOUNT, &files), in_cgroup(0.0, "/unit"));
    }

    #[test]
    fn version_1_is_read_below_the_root_of_a_containers_mount() {
        let memberships = "5:cpu,cpuacct:/other\n4:memory:/docker/7/step\n0::/\n";
        let mount = "40 36 0:36 /docker/7 POINT ro - cgroup cgroup rw,memory";
        let mut files = vec![
            ("memory.limit_in_bytes", "9223372036854771712"),
            ("step/memory.limit_in_bytes", "5000"),
            ("step/memory.usage_in_bytes", "4000"),
            ("step/memory.stat", "inactive_file 1\ntotal_inactive_file 2500\ntotal_active_file 500\n"),
        ];
        assert_eq!(tightest(memberships, mount, &files), in_cgroup(4000.0, "/docker/7/step"));
        files.push(("memory.stat", "hierarchical_memory_limit 3500\n"));
        assert_eq!(tightest(memberships, mount, &files), in_cgroup(3500.0, "/docker/7"));
    }
}
