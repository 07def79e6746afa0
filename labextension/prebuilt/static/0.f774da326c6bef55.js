"use strict";(self.rspackChunkmpnb=self.rspackChunkmpnb||[]).push([[0],{18(e,n,t){var r=t(19),a=t.n(r),o=t(20),p=(t.n(o))()(a());p.push([e.id,`/* JupyterLab's theme, with stand-ins that suit light and dark hosts which lack it. */
.mpnb-panel,
.mpnb-widget {
  --mpnb-text: var(--jp-ui-font-color1, currentColor);
  --mpnb-quiet: var(--jp-ui-font-color2, #858585);
  --mpnb-paper: var(--jp-layout-color1, transparent);
  --mpnb-shade: rgb(128 128 128 / 10%);
  --mpnb-line: var(--jp-border-color2, rgb(128 128 128 / 30%));
  --mpnb-edge: var(--jp-border-color1, rgb(128 128 128 / 60%));
  --mpnb-accent: var(--jp-brand-color1, #2a7fd4);
  --mpnb-good: var(--jp-success-color1, #3f9c45);
  --mpnb-warn: var(--jp-warn-color1, #e08200);
  --mpnb-bad: var(--jp-error-color1, #e0433c);
  --mpnb-small: 11px;
  --mpnb-code: var(--jp-code-font-family, monospace);

  background: var(--mpnb-paper);
  color: var(--mpnb-text);
  font: var(--jp-ui-font-size1, 13px) / 1.4 var(--jp-ui-font-family, system-ui, sans-serif);
  font-variant-numeric: tabular-nums;
}

.mpnb-widget {
  max-width: 1000px;
  border: 1px solid var(--mpnb-line);
}

:is(.mpnb-panel, .mpnb-widget) [hidden] {
  display: none;
}

:is(.mpnb-panel, .mpnb-widget) :focus-visible {
  outline: 2px solid var(--mpnb-accent);
  outline-offset: -1px;
}

.mpnb-dashboard {
  display: flex;
  flex-direction: column;
  container-type: inline-size;
}

/* The switch stays in reach however long the lists are. */
.mpnb-top {
  flex: none;
  max-height: 70%;
  padding: 8px 10px;
  overflow-y: auto;
  border-bottom: 1px solid var(--mpnb-line);
}

.mpnb-body {
  overflow-y: auto;
}

.mpnb-widget .mpnb-body {
  max-height: 440px;
}

/* Summary */

/* Always one line, worst state first, so that the switch below never moves under the pointer. */
.mpnb-tallies {
  display: flex;
  flex-wrap: wrap;
  gap: 0 10px;
  height: 18px;
  overflow: hidden;
  line-height: 18px;
}

.mpnb-headline {
  font-size: 15px;
  font-weight: 600;
}

.mpnb-mark {
  color: var(--mpnb-state, var(--mpnb-quiet));
  font-size: var(--mpnb-small);
}

.mpnb-tally {
  font-size: 12px;
}

.mpnb-tally .mpnb-mark {
  margin-right: 3px;
}

.mpnb-dashboard [data-state="busy"] {
  --mpnb-state: var(--mpnb-good);
}

.mpnb-dashboard [data-state="stalled"] {
  --mpnb-state: var(--mpnb-warn);
}

.mpnb-dashboard [data-state="crashed"] {
  --mpnb-state: var(--mpnb-bad);
}

/* Controls */

.mpnb-actions {
  display: flex;
  flex-wrap: wrap;
  gap: 6px 16px;
  align-items: center;
  margin-top: 6px;
}

.mpnb-buttons {
  display: flex;
  gap: 6px;
}

.mpnb-button,
.mpnb-switch {
  min-height: 24px;
  background: none;
  color: inherit;
  font: inherit;
  white-space: nowrap;
  cursor: pointer;
}

.mpnb-button {
  padding: 0 10px;
  border: 1px solid var(--mpnb-edge);
  border-radius: var(--jp-border-radius, 2px);
}

.mpnb-button:disabled {
  opacity: 0.45;
  cursor: default;
}

.mpnb-button:hover:enabled {
  box-shadow: inset 0 0 0 20px var(--mpnb-shade);
}

.mpnb-primary {
  border-color: var(--mpnb-accent);
  background: var(--mpnb-accent);
  color: var(--jp-ui-inverse-font-color1, white);
}

.mpnb-switch {
  position: relative;
  padding: 0 2px 0 40px;
  border: 0;
  font-weight: 600;
}

.mpnb-switch::before,
.mpnb-switch::after {
  position: absolute;
  top: 50%;
  border-radius: 9px;
  content: "";
  translate: 0 -50%;
}

.mpnb-switch::before {
  left: 0;
  width: 32px;
  height: 18px;
  background: #8a8a8a;
}

.mpnb-switch::after {
  left: 2px;
  width: 14px;
  height: 14px;
  background: white;
  transition: left 0.12s;
}

.mpnb-switch[aria-checked="true"]::before {
  background: var(--mpnb-accent);
}

.mpnb-switch[aria-checked="true"]::after {
  left: 16px;
}

.mpnb-actions [aria-busy="true"] {
  opacity: 0.6;
  cursor: progress;
}

.mpnb-warning,
.mpnb-outcome {
  margin: 8px 0 0;
  padding: 4px 8px;
  border-left: 3px solid var(--mpnb-warn);
  background: var(--mpnb-shade);
  font-size: 12px;
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}

.mpnb-outcome {
  border-left-color: var(--mpnb-accent);
}

.mpnb-stacks-heading {
  display: flex;
  align-items: center;
  justify-content: space-between;
  margin-top: 8px;
  font-size: 12px;
}

.mpnb-dashboard .mpnb-report {
  max-height: 220px;
  margin: 4px 0 2px;
  padding: 6px;
  overflow: auto;
  background: var(--mpnb-shade);
  color: inherit;
  font: var(--mpnb-small) / 1.4 var(--mpnb-code);
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}

/* Sections */

.mpnb-section {
  border-bottom: 1px solid var(--mpnb-line);
}

.mpnb-section > summary {
  display: flex;
  flex-wrap: wrap;
  gap: 0 6px;
  align-items: center;
  padding: 4px 10px;
  background: var(--mpnb-shade);
  font-size: 12px;
  list-style: none;
  white-space: nowrap;
  cursor: pointer;
}

.mpnb-section > summary::-webkit-details-marker {
  display: none;
}

.mpnb-section > summary::before {
  flex: none;
  width: 8px;
  height: 8px;
  background: var(--mpnb-quiet);
  clip-path: polygon(25% 0, 80% 50%, 25% 100%);
  content: "";
}

.mpnb-section[open] > summary::before {
  rotate: 90deg;
}

.mpnb-section-title {
  max-width: calc(100% - 14px);
  overflow: hidden;
  font-weight: 600;
  text-overflow: ellipsis;
}

.mpnb-section-detail {
  margin-left: auto;
}

.mpnb-list {
  margin: 0;
  padding: 0;
  list-style: none;
}

.mpnb-list > * + * {
  border-top: 1px solid var(--mpnb-shade);
}

.mpnb-section-detail,
.mpnb-footnote,
.mpnb-footer,
.mpnb-worker-progress,
.mpnb-plot-label,
.mpnb-tensor-layout,
.mpnb-tensor-size,
.mpnb-tensor-manner {
  color: var(--mpnb-quiet);
  font-size: var(--mpnb-small);
}

.mpnb-footnote,
.mpnb-footer {
  margin: 0;
  padding: 5px 10px;
}

.mpnb-empty {
  padding: 20px 16px;
  text-align: center;
  overflow-wrap: anywhere;
}

.mpnb-empty h3 {
  margin: 0;
  font-size: inherit;
  font-weight: 600;
}

.mpnb-empty p {
  margin: 6px 0 10px;
  color: var(--mpnb-quiet);
}

/* Findings */

/* Old findings must not push the workers out of sight. */
.mpnb-findings .mpnb-list {
  max-height: 240px;
  overflow-y: auto;
}

.mpnb-finding {
  padding: 6px 10px 6px 7px;
  border-left: 3px solid var(--mpnb-warn);
  font-size: 12px;
}

.mpnb-finding-code {
  font-weight: 600;
}

.mpnb-finding-code::first-letter {
  text-transform: uppercase;
}

.mpnb-finding p {
  margin: 2px 0 0;
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}

/* Rows out of sight are not laid out, which is what keeps a thousand of them smooth. */
.mpnb-worker,
.mpnb-tensor {
  content-visibility: auto;
  contain-intrinsic-block-size: auto 48px;
}

/* Workers */

.mpnb-worker {
  display: grid;
  grid-template-areas:
    "mark name state"
    ". work work"
    ". usage usage"
    "report report report";
  grid-template-columns: 14px minmax(0, 1fr) auto;
  align-items: baseline;
  padding: 4px 10px;
  font-size: 12px;
}

.mpnb-worker .mpnb-mark {
  grid-area: mark;
}

.mpnb-worker .mpnb-report {
  grid-area: report;
}

.mpnb-worker-name,
.mpnb-worker-task {
  overflow: hidden;
  text-overflow: ellipsis;
  white-space: nowrap;
}

.mpnb-worker-name {
  grid-area: name;
}

.mpnb-worker-state {
  grid-area: state;
  padding-left: 8px;
  white-space: nowrap;
}

.mpnb-worker:is([data-state="stalled"], [data-state="crashed"]) {
  background: color-mix(in srgb, var(--mpnb-state) 10%, transparent);
}

.mpnb-worker:is([data-state="stalled"], [data-state="crashed"]) .mpnb-worker-state {
  font-weight: 600;
}

.mpnb-work {
  display: flex;
  grid-area: work;
  gap: 8px;
  align-items: baseline;
  justify-content: space-between;
  min-width: 0;
}

.mpnb-worker-task {
  font: var(--mpnb-small) / 1.5 var(--mpnb-code);
}

.mpnb-worker-progress {
  white-space: nowrap;
}

.mpnb-usage {
  display: grid;
  grid-area: usage;
  grid-template-columns: 1fr 1.15fr;
  gap: 0 8px;
  font-size: var(--mpnb-small);
  white-space: nowrap;
}

.mpnb-plot {
  display: flex;
  gap: 4px;
  align-items: baseline;
}

.mpnb-plot svg {
  flex: 1;
  width: 0;
  height: 11px;
  overflow: visible;
  background: var(--mpnb-shade);
  translate: 0 1px;
}

.mpnb-plot polygon {
  fill: var(--mpnb-accent);
  opacity: 0.25;
}

.mpnb-plot polyline {
  fill: none;
  stroke: var(--mpnb-accent);
  vector-effect: non-scaling-stroke;
}

.mpnb-plot-figure {
  min-width: 4.6ch;
  text-align: right;
}

.mpnb-plot[data-quantity="memory"] .mpnb-plot-figure {
  min-width: 6.2ch;
}

/* Tensors */

.mpnb-filter {
  box-sizing: border-box;
  width: calc(100% - 20px);
  margin: 6px 10px 4px;
  padding: 3px 6px;
  border: 1px solid var(--mpnb-edge);
  border-radius: var(--jp-border-radius, 2px);
  background: none;
  color: inherit;
  font: inherit;
  font-size: 12px;
}

.mpnb-tensor {
  display: grid;
  gap: 0 8px;
  align-items: baseline;
  padding: 4px 10px;
  font-size: var(--mpnb-small);
  overflow-wrap: anywhere;
}

.mpnb-tensor-path {
  font-family: var(--mpnb-code);
}

.mpnb-tensor-line {
  display: flex;
  flex-wrap: wrap;
  gap: 0 8px;
  justify-content: space-between;
}

/* With room, a row is one line of a table. */
@container (min-width: 700px) {
  .mpnb-summary {
    display: flex;
    gap: 12px;
    align-items: center;
  }

  .mpnb-worker {
    grid-template-areas:
      "mark name state work usage"
      "report report report report report";
    grid-template-columns: 14px minmax(0, 2fr) 100px minmax(0, 4fr) 270px;
    contain-intrinsic-block-size: auto 18px;
  }

  .mpnb-usage {
    padding-left: 16px;
  }

  .mpnb-tensor {
    grid-template-columns: 4fr 2.5fr 2.2fr 3fr 3fr;
    contain-intrinsic-block-size: auto 16px;
  }

  .mpnb-tensor-line {
    display: contents;
  }
}

@media (forced-colors: active) {
  .mpnb-switch::before,
  .mpnb-switch::after {
    outline: 1px solid;
  }
}
`,""]),t.d(n,{},{A:p})},21(e,n,t){var r=t(19),a=t.n(r),o=t(20),p=(t.n(o))()(a());p.push([e.id,`.mpnb-panel {
  display: flex;
  flex-direction: column;
  min-width: var(--jp-sidebar-min-width, 250px);
  height: 100%;
}

.mpnb-panel-heading {
  display: flex;
  gap: 12px;
  align-items: baseline;
  justify-content: space-between;
  padding: 8px 10px;
  border-bottom: 1px solid var(--mpnb-line);
}

.mpnb-panel-heading h2 {
  margin: 0;
  font-size: var(--mpnb-small);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}

.mpnb-panel-notebook {
  overflow: hidden;
  color: var(--mpnb-quiet);
  font-size: var(--mpnb-small);
  text-overflow: ellipsis;
  white-space: nowrap;
}

.mpnb-panel-content {
  flex: 1;
  min-height: 0;
}

.mpnb-panel .mpnb-dashboard {
  height: 100%;
}

.mpnb-load-outcome {
  white-space: pre-wrap;
}

.mpnb-status-item {
  display: flex;
  gap: 4px;
  align-items: center;
  height: var(--jp-statusbar-height, 24px);
  padding: 0 5px;
  border: 0;
  background: none;
  color: var(--jp-ui-font-color1);
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
  white-space: nowrap;
  cursor: pointer;
}

.mpnb-status-item[hidden] {
  display: none;
}

.mpnb-status-item:hover {
  background: var(--jp-layout-color3);
}

.mpnb-status-item svg {
  display: block;
  width: 14px;
}
`,""]),t.d(n,{},{A:p})},20(e){e.exports=function(e){var n=[];return n.toString=function(){return this.map(function(n){var t="",r=void 0!==n[5];return n[4]&&(t+="@supports (".concat(n[4],") {")),n[2]&&(t+="@media ".concat(n[2]," {")),r&&(t+="@layer".concat(n[5].length>0?" ".concat(n[5]):""," {")),t+=e(n),r&&(t+="}"),n[2]&&(t+="}"),n[4]&&(t+="}"),t}).join("")},n.i=function(e,t,r,a,o){"string"==typeof e&&(e=[[null,e,void 0]]);var p={};if(r)for(var i=0;i<this.length;i++){var s=this[i][0];null!=s&&(p[s]=!0)}for(var m=0;m<e.length;m++){var l=[].concat(e[m]);r&&p[l[0]]||(void 0!==o&&(void 0===l[5]||(l[1]="@layer".concat(l[5].length>0?" ".concat(l[5]):""," {").concat(l[1],"}")),l[5]=o),t&&(l[2]&&(l[1]="@media ".concat(l[2]," {").concat(l[1],"}")),l[2]=t),a&&(l[4]?(l[1]="@supports (".concat(l[4],") {").concat(l[1],"}"),l[4]=a):l[4]="".concat(a)),n.push(l))}},n}},19(e){e.exports=function(e){return e[1]}},12(e){var n=[];function t(e){for(var t=-1,r=0;r<n.length;r++)if(n[r].identifier===e){t=r;break}return t}function r(e,r){for(var a={},o=[],p=0;p<e.length;p++){var i=e[p],s=r.base?i[0]+r.base:i[0],m=a[s]||0,l="".concat(s," ").concat(m);a[s]=m+1;var d=t(l),b={css:i[1],media:i[2],sourceMap:i[3],supports:i[4],layer:i[5]};if(-1!==d)n[d].references++,n[d].updater(b);else{var c=function(e,n){var t=n.domAPI(n);return t.update(e),function(n){n?(n.css!==e.css||n.media!==e.media||n.sourceMap!==e.sourceMap||n.supports!==e.supports||n.layer!==e.layer)&&t.update(e=n):t.remove()}}(b,r);r.byIndex=p,n.splice(p,0,{identifier:l,updater:c,references:1})}o.push(l)}return o}e.exports=function(e,a){var o=r(e=e||[],a=a||{});return function(e){e=e||[];for(var p=0;p<o.length;p++){var i=t(o[p]);n[i].references--}for(var s=r(e,a),m=0;m<o.length;m++){var l=t(o[m]);0===n[l].references&&(n[l].updater(),n.splice(l,1))}o=s}}},14(e){var n={};e.exports=function(e,t){var r=function(e){if(void 0===n[e]){var t=document.querySelector(e);if(window.HTMLIFrameElement&&t instanceof window.HTMLIFrameElement)try{t=t.contentDocument.head}catch(e){t=null}n[e]=t}return n[e]}(e);if(!r)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");r.appendChild(t)}},16(e){e.exports=function(e){var n=document.createElement("style");return e.setAttributes(n,e.attributes),e.insert(n,e.options),n}},15(e,n,t){e.exports=function(e){var n=t.nc;n&&e.setAttribute("nonce",n)}},13(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var n=e.insertStyleElement(e);return{update:function(t){var r,a,o;r="",t.supports&&(r+="@supports (".concat(t.supports,") {")),t.media&&(r+="@media ".concat(t.media," {")),(a=void 0!==t.layer)&&(r+="@layer".concat(t.layer.length>0?" ".concat(t.layer):""," {")),r+=t.css,a&&(r+="}"),t.media&&(r+="}"),t.supports&&(r+="}"),(o=t.sourceMap)&&"u">typeof btoa&&(r+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(o))))," */")),e.styleTagTransform(r,n,e.options)},remove:function(){var e;null===(e=n).parentNode||e.parentNode.removeChild(e)}}}},17(e){e.exports=function(e,n){if(n.styleSheet)n.styleSheet.cssText=e;else{for(;n.firstChild;)n.removeChild(n.firstChild);n.appendChild(document.createTextNode(e))}}},11(e,n,t){var r=t(12),a=t.n(r),o=t(13),p=t.n(o),i=t(14),s=t.n(i),m=t(15),l=t.n(m),d=t(16),b=t.n(d),c=t(17),f=t.n(c),u=t(18),h={};h.styleTagTransform=f(),h.setAttributes=l(),h.insert=s().bind(null,"head"),h.domAPI=p(),h.insertStyleElement=b(),a()(u.A,h),u.A&&u.A.locals&&u.A.locals;var g=t(21),x={};x.styleTagTransform=f(),x.setAttributes=l(),x.insert=s().bind(null,"head"),x.domAPI=p(),x.insertStyleElement=b(),a()(g.A,x),g.A&&g.A.locals&&g.A.locals}}]);