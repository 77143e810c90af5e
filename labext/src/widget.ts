/** The viewer as an anywidget. gradwatch/render/widget.py declares the traits. */
import type { Selection } from './viewer/model/selection';
import { mount } from './viewer/mount';
import type { ViewerState } from './viewer/state';

interface Traits {
  _report: unknown;
  /** A reference to the one widget in the kernel that holds the layout worker. */
  _engine: string;
  selection: Selection | null;
  step: number | null;
}

interface Model {
  get<Name extends keyof Traits>(name: Name): Traits[Name];
  set<Name extends keyof Traits>(name: Name, value: Traits[Name]): void;
  save_changes(): void;
  on(event: string, listener: () => void): void;
  off(event: string, listener: () => void): void;
  widget_manager: { get_model(id: string): Promise<{ get(name: 'source'): string }> };
}

async function render({ model, el }: { model: Model; el: HTMLElement }): Promise<() => void> {
  const loadEngine = async () => {
    const id = model.get('_engine').replace('IPY_MODEL_', '');
    return (await model.widget_manager.get_model(id)).get('source');
  };
  const viewer = await mount(el, model.get('_report'), { loadEngine });
  const unlinks = viewer.state ? linkTraits(model, viewer.state) : [];
  return () => {
    for (const unlink of unlinks) unlink();
    viewer.dispose();
  };
}

function linkTraits(model: Model, state: ViewerState): (() => void)[] {
  function link<Name extends 'selection' | 'step'>(
    name: Name,
    adopt: (value: Traits[Name]) => void,
  ) {
    const signal = state[name];
    const differ = () => JSON.stringify(model.get(name)) !== JSON.stringify(signal.peek());
    const fromPython = () => differ() && adopt(model.get(name));
    fromPython();
    model.on(`change:${name}`, fromPython);
    const unsubscribe = signal.subscribe(() => {
      if (!differ()) return;
      model.set(name, signal.peek() as Traits[Name]);
      model.save_changes();
    });
    return [unsubscribe, () => model.off(`change:${name}`, fromPython)];
  }
  return [
    ...link('selection', selection => state.select(selection)),
    ...link('step', step => (step === null ? state.leaveReplay() : state.goToStep(step))),
  ];
}

export default { render };
