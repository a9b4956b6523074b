# Shows a `{{ fault.verdict }}` finding of pplfuzz's with llama.cpp's own llama-perplexity, as {{ stem }}.sh does.
#
#   powershell -ExecutionPolicy Bypass -File {{ stem }}.ps1 BUILD_A {{ "BUILD_B" if two_builds else "[BUILD_B]" }} [-Model FILE]
#
# A BUILD is a folder, or a llama-perplexity program. Exits 1 when the fault shows, 0 when it doesn't, and 125 when it can't tell.
param([string]$BuildA = 'llama-perplexity', [string]$BuildB, [string]$Model, [string]$ModelB)
$ErrorActionPreference = 'Stop'
function Fault($why) { Write-Host "The fault shows: $why"; exit 1 }
function CannotTell($why) { Write-Host "Cannot tell: $why"; exit 125 }
trap { CannotTell $_ }
{% if obstacle %}
CannotTell {{ ("llama-perplexity cannot show this fault: " ~ obstacle ~ ". Use pplfuzz replay.")|powershell }}
{% else %}
{% if two_builds %}
if (-not $BuildB) { CannotTell 'this finding needs two builds' }
{% endif %}
if (-not $BuildB) { $BuildB = $BuildA }

{% for side in sides %}
${{ side.name }} = @{
    Name = '{{ side.name }}'; Build = $Build{{ side.name|upper }}; Text = {{ side.text|powershell }}
    Model = if (${{ side.parameter }}) { Convert-Path -LiteralPath ${{ side.parameter }} } else { [IO.Path]::Combine($PSScriptRoot, {{ side.model|powershell }}) }
    Flags = @({{ side.flags|map("powershell")|join(", ") }})
    Defaults = @({{ side.defaults|map("powershell")|join(", ") }})
    Variables = @{ {% for name in side.variables %}{{ name|powershell }} = {{ side.variables[name]|powershell }}; {% endfor %}}
}
{% endfor %}
# Where any are given, only these stretches of rows, each FIRST:COUNT, are compared.
$spans = [string[]]@({{ spans|map("powershell")|join(", ") }})
$inherited = 'LLAMA_ARG_.*|{{ switches|join("|") }}'

# The tool saves 8 bytes; the chunk size, vocabulary size and chunk count; the tokens; then a row a scored position.
# A row is two floats, and a 16-bit log-probability for each token of the vocabulary.
Add-Type -TypeDefinition @'
using System;
using System.Collections.Generic;
public class Saved {
    byte[] bytes; int vocabulary, rowBytes, start, rows;
    public bool IsWhole;
    public Saved(string path, int scored) {
        bytes = System.IO.File.Exists(path) ? System.IO.File.ReadAllBytes(path) : new byte[0];
        if (bytes.Length < 20) return;
        int chunks = BitConverter.ToInt32(bytes, 16);
        vocabulary = BitConverter.ToInt32(bytes, 12); rowBytes = (vocabulary + vocabulary % 2) * 2 + 8;
        start = 20 + chunks * BitConverter.ToInt32(bytes, 8) * 4; rows = chunks * scored;
        IsWhole = bytes.Length >= start + (long)rows * rowBytes;
    }
    bool Same(Saved other, int ours, int theirs, int count) {
        for (int i = 0; i < count; i++) if (bytes[ours + i] != other.bytes[theirs + i]) return false;
        return true;
    }
    IEnumerable<int> Offsets(string[] spans) {
        foreach (string span in spans.Length > 0 ? spans : new[] { "0:" + rows }) {
            int first = int.Parse(span.Split(':')[0]), count = int.Parse(span.Split(':')[1]);
            for (int row = first; row < first + count; row++) yield return row * rowBytes;
        }
    }
    public bool HasSameTokens(Saved other) { return start == other.start && Same(other, 20, 20, start - 20); }
    public bool HasSameRows(Saved other, string[] spans) {
        foreach (int at in Offsets(spans)) if (!Same(other, start + at, other.start + at, rowBytes)) return false;
        return true;
    }
    public bool IsFinite() {
        foreach (int at in Offsets(new string[0])) if (!(Math.Abs(BitConverter.ToSingle(bytes, start + at + 4)) < float.MaxValue)) return false;
        return true;
    }
    double Step(int at, int token) { return (BitConverter.ToUInt16(bytes, start + at + 8 + 2 * token) - 65535.0) * BitConverter.ToSingle(bytes, start + at); }
    public double[] Divergences(Saved other, string[] spans) {
        var all = new List<double>();
        foreach (int at in Offsets(spans)) {
            double ours = 0, theirs = 0, gap = 0;
            for (int token = 0; token < vocabulary; token++) {
                if (BitConverter.ToUInt16(bytes, start + at + 8 + 2 * token) + BitConverter.ToUInt16(other.bytes, other.start + at + 8 + 2 * token) == 0) continue;
                double x = Step(at, token), y = other.Step(at, token);
                ours += Math.Exp(x); theirs += Math.Exp(y); gap += Math.Exp(x) * (x - y);
            }
            all.Add(ours > 0 ? gap / ours + Math.Log(theirs / ours) : 0);
        }
        return all.ToArray();
    }
}
'@

function Find-Tool($build) {
    $names = 'llama-perplexity.exe', 'llama-perplexity', 'llama.exe'
    $places = '.', 'bin', 'bin/Release', 'build/bin', 'build/bin/Release'
    $paths = @($build) + @(foreach ($name in $names) { foreach ($place in $places) { "$build/$place/$name" } })
    foreach ($path in $paths) { if (Test-Path -LiteralPath $path -PathType Leaf) { return Convert-Path -LiteralPath $path } }
    (Get-Command $build -CommandType Application)[0].Source
}

# Gives the tool's output, and its exit code unless it is still running.
function Start-Tool($tool, $words, $variables) {
    if ($tool -like '*llama.exe') { $words = @('perplexity') + $words }
    $start = New-Object Diagnostics.ProcessStartInfo $tool
    $start.Arguments = ($words | ForEach-Object { '"' + ($_ -replace '(\\*)"', '$1$1\"' -replace '(\\+)$', '$1$1') + '"' }) -join ' '
    $start.UseShellExecute = $false; $start.RedirectStandardOutput = $start.RedirectStandardError = $true
    @($start.Environment.Keys) -match "^($inherited)$" | ForEach-Object { $null = $start.Environment.Remove($_) }
    $variables.GetEnumerator() | ForEach-Object { $start.Environment[$_.Key] = $_.Value }
    $process = [Diagnostics.Process]::Start($start)
    $out, $log = $process.StandardOutput.ReadToEndAsync(), $process.StandardError.ReadToEndAsync()
    if (-not $process.WaitForExit({{ fault.time_limit * 1000 if fault.time_limit else -1 }})) { $process.Kill(); return @{ Output = '' } }
    @{ Output = $out.Result + $log.Result; Code = $process.ExitCode }
}

# Sets the side's Saved, and its Trouble if anything went wrong.
function Invoke-Side($side) {
    $tool, $saved = (Find-Tool $side.Build), [IO.Path]::GetTempFileName()
    if (-not (Test-Path -LiteralPath $side.Model)) { CannotTell "the model $($side.Model) is missing; name it with -Model FILE" }
    $help = (Start-Tool $tool @('--help') @{}).Output
    $flags = for ($i = 0; $i -lt $side.Flags.Count; $i++) {
        $flag = $side.Flags[$i]
        if ($flag -ceq '-fa' -and $help -notmatch '--flash-attn +\[?on') { if ($side.Flags[++$i] -eq 'on') { $flag } }
        elseif ($flag -ceq '--no-mmap' -and $help -match '--load-mode') { '--load-mode', 'none' }
        else { $flag }
    }
    $flags += @($side.Defaults | Where-Object { $help -cmatch "(\n|, +)$_[ ,]" })
    if ($help -match '--fit ') { $flags += '-fit', 'off' }
    Write-Host "$($side.Name)> llama-perplexity $flags"
    $files = '-m', $side.Model, '-bf', "$saved.txt", '--kl-divergence-base', $saved
    # The text as -f reads it elsewhere: here that flag would change its line ends.
    $text = [IO.File]::ReadAllBytes([IO.Path]::Combine($PSScriptRoot, $side.Text))
    if ($text.Length -and $text[-1] -eq 10) { [Array]::Resize([ref]$text, $text.Length - 1) }
    try {
        [IO.File]::WriteAllBytes($files[3], $text)
        $ended = Start-Tool $tool ($files + $flags) $side.Variables
        $side.Saved = New-Object Saved $saved, {{ scored }}
    } finally { Remove-Item -LiteralPath $saved, $files[3] }
    $side.Trouble = if ($side.Saved.IsWhole) { if (-not $side.Saved.IsFinite()) { 'gives NaN or infinity' } }
    elseif ($null -eq $ended.Code) { 'is still running' }
    elseif ($ended.Code -eq 0xC0000135 -or $ended.Output -match 'invalid argument|while handling argument|bad_alloc|out of memory|failed to allocate|you need at least{{ "|error loading model|failed to load model" if fault.stage != "load" }}') {
        CannotTell "this build can't run side $($side.Name): $(($ended.Output.Trim() -split "`n")[-1])"
    } else { 'stops early, with exit code 0x{0:X}' -f $ended.Code }
}

foreach ($round in 1..{{ fault.repeats }}) {
    Invoke-Side $a
    Invoke-Side $b
{% if not fault.both_may_fail %}
    if ($a.Trouble -and $b.Trouble) { CannotTell "both sides fail: a $($a.Trouble), and b $($b.Trouble)" }
{% endif %}
    foreach ($side in $a, $b) {
        $failed = "side $($side.Name) $($side.Trouble)"
        if ($side.Trouble -and {{ "$failed -notmatch 'NaN'" if fault.symptom == "failure" else "$false" if fault.symptom == "tokens" else "$failed -match 'NaN'" }}) { Fault $failed }
        if ($side.Trouble) { CannotTell "$failed, which is another fault" }
    }
{% if fault.symptom in ["tokens", "bits", "divergence"] and same_text %}
    if (-not $a.Saved.HasSameTokens($b.Saved)) { {{ "Fault" if fault.symptom == "tokens" else "CannotTell" }} 'the sides tokenize the text differently' }
{% endif %}
{% if fault.symptom == "bits" %}
    if (-not $a.Saved.HasSameRows($b.Saved, $spans)) { Fault 'the saved log-probabilities differ' }
{% elif fault.threshold %}
    # Rounding explains a KL of up to {{ fault.threshold.noise }} at the {{ "median" if fault.threshold.at_median else "worst" }} position, and the finding had {{ fault.threshold.found }}.
    $all = $a.Saved.Divergences($b.Saved, $spans)
    $above = @($all | Where-Object { $_ -gt {{ fault.threshold.kl }} }).Count
    Write-Host "KL: above {{ fault.threshold.kl }} at $above of $($all.Count) positions"
    if ({{ "$above * 2 -ge $all.Count" if fault.threshold.at_median else "$above -gt 0" }}) { Fault 'the sides differ by more than rounding explains' }
{% endif %}
}
Write-Host 'The fault does not show.'
exit 0
{% endif %}
