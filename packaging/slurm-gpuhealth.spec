# The tree is ready: nothing in it is to be stripped, compiled or rewritten.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost

Name: slurm-gpuhealth
Version: @VERSION@
Release: @RELEASE@
Summary: GPU health for Slurm
# rpmbuild insists on this tag.
License: Unspecified
AutoReqProv: no
Requires: (python3 >= 3.9 or python3.12 or python3.11 or python311 or python39)
Requires: findutils

%description
@SUMMARY@.

%install
mkdir -p %{buildroot}
cp -a %{tree}/usr %{buildroot}
# This is zsh's folder outside Debian.
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%files
%defattr(-,root,root,-)
/usr/bin/*
/usr/lib/gpuhealth
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/%{name}
%doc /usr/share/man/man1/*

# By now an upgrade has also removed the old release's files.
%posttrans
@FUNCTIONS@
after_install

%preun
@FUNCTIONS@
if [ "$1" = 0 ]; then before_removal; fi

%postun
@FUNCTIONS@
if [ "$1" = 0 ]; then after_removal; fi
